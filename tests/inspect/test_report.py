import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

import tokenloom as tl
from tokenloom.inspect.report_figures import make_report
from tokenloom.inspect.report_page import render

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.errors.TokenloomWarning")

MARKUP = (
    "\"'></title></style></svg><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">&lt;"
)
FILE = "<img src=x onerror=alert(1)>'.jsonl"
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def recipe_of(sources, **keys):
    return {"tokenizer": "bytes", "seq_len": 16, "batch_size": 4, "sources": sources} | keys


def texts(*words):
    return {"records": [{"text": word} for word in words]}


@pytest.fixture
def marked_up(tmp_path):
    """A page with markup in a document, a file's name and a source's name, and so in its title and its warnings."""
    (tmp_path / FILE).write_text(json.dumps({"text": f"in a document: {MARKUP}"}))
    sources = {f"source {MARKUP}": {"files": str(tmp_path / FILE), "layout": "windows"}}
    return render(make_report(recipe_of(sources, seq_len=256, steps=5)))


@pytest.fixture
def browse(tmp_path):
    """The document and the console's messages, once Chromium has opened this page from a file."""
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("chromium is not on PATH")

    def browse(html):
        (tmp_path / "page.html").write_text(html, "utf-8")
        command = [program, *FLAGS.split(), "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
        command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
        command += ["--enable-logging=stderr", "--dump-dom", (tmp_path / "page.html").as_uri()]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", timeout=120, check=True)
        return done.stdout, [line for line in done.stderr.splitlines() if ":CONSOLE" in line]

    return browse


def test_markup_is_text_and_nothing_is_fetched(marked_up):
    page = Page(marked_up)
    assert all(text in page.text for text in (f"in a document: {MARKUP}", f"source {MARKUP}", FILE))
    assert not {"script", "img", "link", "a"} & set(page.tags)
    assert not {"src", "href", "onerror", "style"} & page.attributes
    assert "url(" not in marked_up


def test_chromium_builds_the_same_page_without_a_complaint(marked_up, browse):
    document, console = browse(marked_up)
    assert not console
    assert Page(document).tags == Page(marked_up).tags
    assert Page(document).text.strip() == Page(marked_up).text.strip()


def test_the_policy_stops_a_script_that_got_into_the_page(marked_up, browse):
    document, console = browse(marked_up.replace("</body>", "<script>document.body.id = 'ran'</script></body>"))
    assert "id" not in Page(document).attributes
    assert "Content Security Policy" in console[0]


def test_lengths_are_binned_with_an_edge_where_documents_stop_fitting():
    sizes = [1, 2, 5, 16, 17, 17, 18, 40, 1000]
    source = texts(*("x" * size for size in sizes)) | {"bos": False, "layout": "pack", "overflow": "drop"}
    report = make_report(recipe_of({"a": source}))
    lengths = report.lengths["a"]
    bins = zip(lengths.edges, lengths.edges[1:], strict=False)
    assert lengths.counts == [sum(low < size <= high for size in sizes) for low, high in bins]
    assert lengths.too_long == report.plan.sources["a"].cut_per_pass["documents_dropped"] == 3
    assert (lengths.longest, lengths.mean) == (1000, sum(sizes) / len(sizes))


def test_losses_name_each_cause_with_its_amount():
    source = texts("abcd", "abcd", "", "x" * 30, "efghi") | {"bos": False, "dedupe": True}
    report = make_report(recipe_of({"a": source | {"layout": "windows", "overflow": "truncate"}}))
    assert [(loss.cause, loss.amount, loss.total) for loss in report.losses] == [
        ("Gave no document", 1, 5),
        ("Removed by dedupe", 4, 43),
        ("Too long, truncated", 13, 39),
        ("Padding", 25, 48),
    ]


def test_each_source_that_is_served_has_a_sample():
    sources = {
        "big": texts(*["words " * 9] * 300),
        "small": texts("rare"),
        "late": texts("late") | {"share": 0},
        "never": texts("never") | {"share": 0},
        "timing": {"synthetic": 10**15, "share": 0.1},
    }
    recipe = recipe_of(sources, steps=600, bucket=4, phases=[{"from_step": 500, "shares": {"late": 0.1}}])
    report, loader = make_report(recipe), tl.Loader(recipe)
    assert [sample.row.source for sample in report.samples] == ["big", "late", "small", "timing"]
    assert all(loader[sample.step].sources[sample.row.row] == sample.row.source for sample in report.samples)
    assert "phase at 500" in Page(render(report)).text
    assert [sample.step for sample in make_report(recipe, step=77).samples] == [77] * 4


@pytest.mark.parametrize("kind", ["chat", "pairs", "choices"])
def test_answers_are_marked_in_every_kind(kind, recipe_of_kind):
    page = render(make_report(recipe_of_kind(kind, 0), step=0))
    assert "<mark>answer " in page
    assert "<mark>question" not in page


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.slow_except(4)
def test_any_recipe_gives_a_page_with_finite_coordinates(corpora, seed):
    try:
        report = make_report(corpora.random_recipe(seed) | {"skip_steps": [0]})
    except tl.TokenloomError:
        return
    assert all(0 < loss.amount <= loss.total for loss in report.losses)
    assert not any(word in render(report) for word in ('"nan', '"inf', 'width="-', 'height="-'))
