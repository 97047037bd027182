"""The manual agrees with itself and with the code."""

import re
import runpy
from dataclasses import fields

from vllm import EngineArgs
from vllm.config import RequestLimits
from vllm.config.options import Option
from vllm_serve.options import ServerOptions


def test_the_chart_shows_the_table(request):
    root = request.config.rootpath
    draw = runpy.run_path(root / "benchmarks/chart.py")["draw"]
    drawn = draw((root / "docs/performance.md").read_text())
    assert (root / "docs/performance.svg").read_text("utf-8") == drawn, "Run benchmarks/chart.py."


def test_links_between_pages_lead_somewhere(request):
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    root = request.config.rootpath
    for page in root / "README.md", *root.glob("docs/*.md"):
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)


def test_each_argument_that_is_refused_or_ignored_is_listed(request):
    page = (request.config.rootpath / "docs/migrating.md").read_text()
    for field in fields(EngineArgs):
        if (option := field.metadata.get(Option)) and (option.missing or option.ignored):
            assert f"`{field.name}`" in page


def test_each_limit_is_stated_with_its_value(request):
    text = "".join(page.read_text() for page in request.config.rootpath.glob("docs/*.md"))
    for limit in *fields(RequestLimits), *fields(ServerOptions):
        if limit.name.startswith("max_") and (value := limit.default):
            name = f"({limit.name}|--{limit.name.replace('_', '-')})"
            assert re.search(rf"`{name}` \| ({value:,}|{value / 2**20:g} MiB) \|", text), limit.name
