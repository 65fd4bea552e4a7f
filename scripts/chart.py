"""Draw the README's chart from figures of docs/speed.md: python -m scripts.chart"""

from pathlib import Path

CHART = Path(__file__).parents[1] / "docs" / "speed.svg"
# What was timed, and the seconds without tlpool and with it, as that page writes them.
FIGURES = [
    ("192 kernels on 2 cores\ntlpool warm, against par_compile", "229.5", "35.6"),
    ("192 kernels on 16 cores\ntlpool warm, against par_compile", "51.4", "12.0"),
    ("44 third-party kernels on 2 cores\ntlpool warm, against par_compile", "186.3", "59.7"),
    ("The wait for one edited GEMM\ntlpool run, with the server up", "2.55", "0.81"),
    ("@autotune with 72 configs on an H100\ntlpool run, with the server up", "64.0", "19.1"),
    ("TileLang's example tests on an H100\npytest --tlpool", "289", "77.4"),
]


def draw() -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tlpool", "font.size": 10})
    figure = Figure(figsize=(8.4, 3.9), layout="constrained")
    axes = figure.subplots()
    rows = range(len(FIGURES))
    shares = [float(ours) / float(stock) for _, stock, ours in FIGURES]
    without = axes.barh([row - 0.19 for row in rows], 1, 0.36, color="#b9bec7", label="TileLang alone")
    with_it = axes.barh([row + 0.19 for row in rows], shares, 0.36, color="#1f6feb", label="with tlpool")
    axes.bar_label(without, [f"{stock} s" for _, stock, _ in FIGURES], padding=4)
    labels = [
        f"{ours} s, {1 / share:.1f} times sooner" for (*_, ours), share in zip(FIGURES, shares, strict=True)
    ]
    axes.bar_label(with_it, labels, padding=4, fontweight="bold")
    axes.set_yticks(rows, [name for name, *_ in FIGURES])
    axes.set(xlim=(0, 1.14), xticks=[], frame_on=False)
    axes.tick_params(length=0)
    axes.invert_yaxis()
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw()
