from support import ROOT
from support.pages import run_examples


def test_the_examples_in_the_docs_run(driver):
    run_examples(ROOT / "docs/cuda.md")
