"""Plug-ins for inference engines. They use only the public interface of fatattn."""
