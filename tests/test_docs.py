"""The docs' examples run and print what they say, and the examples folder works."""

import re
import runpy
import shlex

import onnx
import pytest

from support import ROOT, models, run_python
from support.command import tensorway
from support.pages import run_examples

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# tests/adapters/cuda runs the page that needs a GPU.
WITH_EXAMPLES = [page for page in PAGES if "```py" in page.read_text("utf-8") and page.name != "cuda.md"]


def page_id(page):
    return page.name


def commands(page):
    found = re.findall(r"^tensorway (\w+ \S+\.\w+.*)$", page.read_text("utf-8"), re.MULTILINE)
    assert found
    return found


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=page_id)
def test_the_examples_on_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(models.sum_and_product(), "model.onnx")
    run_examples(page)
    if page.name == "recipes.md":  # its examples have made the files that the commands read
        for line in dict.fromkeys(commands(page) + commands(ROOT / "README.md")):
            tensorway(*shlex.split(line))


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_tables_are_current_and_links_lead_somewhere(page):
    text = page.read_text("utf-8")
    assert runpy.run_path(ROOT / "docs/tables.py")["regenerated"](text) == text, "run `make docs`"
    for link in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / link).exists(), link


def test_the_readme_leads_to_every_page_and_the_recipes_to_every_example():
    readme, recipes = ((ROOT / name).read_text("utf-8") for name in ("README.md", "docs/recipes.md"))
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in readme] == []
    assert [each.name for each in (ROOT / "examples").glob("*.py") if f"/{each.name})" not in recipes] == []


def run_example(name):
    return run_python(f"import runpy; runpy.run_path({str(ROOT / 'examples' / name)!r}, run_name='__main__')")


def test_the_demo_bridges_a_model_without_a_copy():
    assert "PyTorch in, PyTorch out, 0 copies" in run_example("demo.py")


def test_a_camera_frame_reaches_a_model_and_is_given_back_once():
    assert run_example("camera_frame.py").splitlines()[2:] == [
        "The frame went back to the decoder.",
        "Mean red, green and blue: 1.0 0.0 0.0",
    ]


def test_an_npu_output_becomes_floats_in_one_pass():
    assert run_example("npu_output.py").endswith("in 1 pass\nanchor 1, row 20, column 30: 0.875")


@pytest.mark.download
def test_semantic_search_ranks_the_right_sentence_first():
    lines = run_example("semantic_search.py").splitlines()
    best = dict(zip(lines[::4], lines[1::4], strict=True))
    assert "pasta" in best["What should I cook tonight?"]
    assert "router" in best["My wifi is not working"]
    assert "interest rates" in best["Why are loans getting more expensive?"]


def test_a_parquet_file_is_scored_as_scikit_learn_would():
    assert run_example("score_parquet.py") == "10,000 rows scored, of which 10,000 as scikit-learn does"
