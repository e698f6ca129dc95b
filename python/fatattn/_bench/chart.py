"""A benchmark as a bar chart."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

_FORMATS = (".png", ".svg", ".pdf")


def check_chart_path(path: Path) -> None:
    """Fails now, rather than after the timing."""
    if not find_spec("matplotlib"):
        raise RuntimeError("--chart needs matplotlib: pip install 'fatattn[plot]'")
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"--chart is {str(path)!r}; its name must end in {', '.join(_FORMATS)}")
    if not path.parent.is_dir():
        raise ValueError(
            f"--chart is {str(path)!r}, but the folder {str(path.parent)!r} does not exist"
        )


def write_chart(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    results = report["results"]
    peers = dict.fromkeys(name for row in results for name in row["peers_us"])
    series = {"fatattn": [row["us"] for row in results]}
    series |= {
        f"{name} (16-bit, unpaged)": [row["peers_us"].get(name, 0) for row in results]
        for name in peers
    }
    fastest = [min(time for time in times if time) for times in zip(*series.values(), strict=True)]

    figure = Figure(
        figsize=(9, 1.4 + len(results) * (0.15 + 0.15 * len(series))), layout="constrained"
    )
    axes = figure.subplots()
    height = 0.8 / len(series)
    for index, (label, times) in enumerate(series.items()):
        places = [row + index * height for row in range(len(results))]
        speeds = [best / time if time else 0 for best, time in zip(fastest, times, strict=True)]
        if not peers:
            speeds = [row["gb_per_s"] for row in results]
        bars = axes.barh(places, speeds, height, label=label)
        axes.bar_label(
            bars, [f"{time:.1f} µs" if time else "" for time in times], padding=3, fontsize=7
        )
    axes.set_yticks(
        [row + 0.4 - height / 2 for row in range(len(results))],
        [row["name"] for row in results],
        fontsize=8,
    )
    axes.set_xlabel("speed, as a share of the fastest" if peers else "GB/s")
    axes.set_title(f"Attention on {report['gpu']} (longer is faster)")
    axes.margins(x=0.1, y=0.01)
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=min(len(series), 4), fontsize=8, frameon=False)

    unfinished = path.with_name(f".{path.name}.part")
    try:
        figure.savefig(unfinished, format=path.suffix[1:].lower(), dpi=110)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
