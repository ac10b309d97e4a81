"""`trainsan demo`."""

TEXT = {
    "missing": "the demo needs more packages: pip install {packages}",
    "unaided": (
        "A small network learns handwritten digits (E. Alpaydin and C. Kaynak, UCI, by way of\n"
        "scikit-learn). One of the 1797 scans is blank. Unaided, the run just turns NaN:\n\n"
        "$ python {script}"
    ),
    "watched": "\nThe same script, unchanged:\n\n$ trainsan run {script}",
}
