from pathlib import Path

from support.pages import run_examples


def test_the_examples_in_the_docs_run(driver):
    run_examples(Path(__file__).parents[2] / "docs/cuda.md")
