"""Runs the examples on a page of the docs."""

import doctest
import re


def run_examples(page):
    names = {}
    for language, code in re.findall(r"```(python|pycon)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
            continue
        session = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), 0)
        runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
        report = []
        if runner.run(session, out=report.append, clear_globs=False).failed:
            raise AssertionError("".join(report))
        names = session.globs
