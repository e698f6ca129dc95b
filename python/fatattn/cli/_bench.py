"""Time calls as a model's layer meets them, beside any other attention library installed."""

import argparse
import sys
import warnings
from dataclasses import asdict
from typing import Any

import fatattn
from fatattn import _cuda
from fatattn._bench.chart import check_chart_path, write_chart
from fatattn._bench.layer import Layers
from fatattn._bench.peers import Peer, installed_peers, time_peer
from fatattn._bench.timing import time_fatattn
from fatattn._bench.workload import Attention, Workload

from ._common import print_json, print_table, usable_device, with_progress
from ._shapes import add_workload_arguments, user_path, workload_of, workloads_from

_GGML: dict[str, Any] = {"dtype": "fp32", "masked": True, "page_size": 0}  # as llama.cpp calls
_SUITE = [
    workload_of("llama3-8b"),
    workload_of("llama3-8b", keys=32768),
    workload_of("llama3-8b", batch=32),
    workload_of("llama3-8b", batch=32, page_size=1),
    workload_of("llama3-8b", batch=256, keys=512),
    workload_of("llama3-8b", batch=16, queries=4),
    workload_of("llama3-70b-tp8", batch=32),
    workload_of("qwen3.5-27b", keys=512),
    workload_of("qwen3.5-27b", keys=2048),
    workload_of("gpt-oss", batch=32),
    *(workload_of("llama3-8b", format=format, batch=32) for format in ("fp8_e4m3", "q8_0", "q4_0")),
    *(
        workload_of("llama3-8b", format=format, keys=32768, **_GGML)
        for format in ("q8_0", "q5_1", "q4_0")
    ),
    *(
        workload_of(model, batch=batch, queries=tokens, keys=tokens, page_size=0)
        for model, batch, tokens in [
            ("llama3-8b", 2, 8192),
            ("llama3-8b", 16, 1024),
            ("llama3-1b", 2, 8192),
            ("llama3-1b", 1, 232),
            ("gemma3-12b", 2, 8192),
            ("deepseek-v3-tp8", 2, 8192),
        ]
    ),
    *(
        workload_of("llama3-8b", queries=512, keys=16384, format=format)
        for format in ("bf16", "fp8_e4m3")
    ),
    workload_of("llama3-8b", queries=512, keys=16384, format="q4_0", **_GGML),
    *(workload_of("deepseek-v3-mla", heads=heads, batch=128) for heads in (128, 64, 16)),
    workload_of("deepseek-v3-mla", batch=64, queries=2),
    workload_of("deepseek-v3-mla", heads=16, batch=8),
    workload_of("deepseek-v3-mla", heads=16, keys=32768),
    *(workload_of("deepseek-v3-mla-fp8", heads=heads, batch=128) for heads in (128, 16)),
    *(workload_of("deepseek-v3.2-sparse", heads=heads, batch=64) for heads in (128, 16)),
    workload_of("deepseek-v3.2-sparse", queries=2048, keys=32768, format="bf16"),
    workload_of("deepseek-v4-sparse", batch=128, queries=2),
    workload_of("deepseek-v3.2-indexer", batch=64),
    workload_of("deepseek-v3.2-indexer", queries=4096),
    workload_of("deepseek-v3.2-append", batch=4),
    *(workload_of("kimi-linear", heads=heads, gate="bounded") for heads in (96, 32, 12)),
    *(workload_of("kimi-linear", heads=heads) for heads in (96, 32, 12)),
    workload_of("qwen3-next-gdn"),
    workload_of("kimi-linear", batch=128, queries=1),
    workload_of("kimi-linear", batch=4, queries=4, drafts=True),
    *(workload_of(model, batch=4) for model in ("kimi-linear-conv", "kimi-linear-norm")),
    workload_of("qwen3-8b-append", batch=4),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser)
    parser.add_argument("--tier", help="force a tier")
    parser.add_argument("--no-peers", action="store_true", help="time only fatattn")
    parser.add_argument(
        "--chart",
        type=user_path,
        metavar="FILE",
        help="also draw a .png, .svg or .pdf",
    )


def _measure(
    workload: Workload, peers: dict[str, Peer], layers: Layers, options: argparse.Namespace
) -> dict[str, Any]:
    microseconds, decision = time_fatattn(workload, fatattn.Options(tier=options.tier), layers)
    peers_us, peers_skipped = {}, {}
    for name, peer in peers.items():
        if not isinstance(workload, Attention) or not workload.causal:
            break
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                peers_us[name] = round(time_peer(peer, workload, options.device, layers), 2)
        except Exception as error:  # whatever stops a peer, the other figures still stand
            peers_skipped[name] = (str(error).strip() or repr(error)).splitlines()[0][:200]
    return {
        "name": workload.name,
        "shape": asdict(workload),
        "kernel": decision.kernel,
        "fallback": decision.fallback,
        "us": round(microseconds, 2),
        "gb_per_s": round(workload.bytes / microseconds / 1e3, 1),
        "tflop_per_s": round(workload.flops / microseconds / 1e6, 2),
        "peers_us": peers_us,
        "peers_skipped": peers_skipped,
    }


def _print(report: dict[str, Any], peers: list[str]) -> None:
    print(f"fatattn {report['version']} on {report['gpu']}\n")
    headers = [
        "case (requests x length)",
        "kernel",
        "us",
        "GB/s",
        "TFLOP/s",
        *(f"{name} us" for name in peers),
    ]
    rows = [
        [
            row["name"],
            row["kernel"],
            f"{row['us']:.1f}",
            f"{row['gb_per_s']:.0f}",
            f"{row['tflop_per_s']:.1f}",
        ]
        + [f"{row['peers_us'][name]:.1f}" if name in row["peers_us"] else "-" for name in peers]
        for row in report["results"]
    ]
    print_table(headers, rows, numeric=range(2, len(headers)))
    if peers:
        print("\nPeers read an unpaged 16-bit cache.")
    for row in report["results"]:
        for name, reason in row["peers_skipped"].items():
            print(f"{name} was not timed on {row['name']}: {reason}", file=sys.stderr)


def run(options: argparse.Namespace) -> int:
    workloads = workloads_from(options, _SUITE)
    if options.chart:
        check_chart_path(options.chart)
    device = usable_device(options.device)
    _cuda.use_device(options.device)
    peers = {} if options.no_peers else installed_peers()
    layers = Layers()
    results = [
        _measure(workload, peers, layers, options)
        for workload in with_progress(workloads, "Timing")
    ]
    report = {"version": fatattn.__version__, "gpu": device["name"], "results": results}
    if options.json:
        print_json(report)
    else:
        _print(report, list(peers))
    if options.chart:
        write_chart(report, options.chart)
    return 0
