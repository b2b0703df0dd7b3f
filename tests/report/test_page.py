"""The page, and that the program's names and strings stay text in it and in generated code."""

import base64
import hashlib
import html.parser
import os
import shutil
import subprocess
import types

import pytest
import torch
from oracle import assert_same

import torchwick

NAMES = ["</script><script>document.title='run'</script>", "<img src=x>", 'it\'s "so"\nraise SystemExit', "{0}\\", "`"]
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
POINT = """
document.querySelector("g.op").dispatchEvent(new MouseEvent("mouseover", {bubbles: true}));
document.currentScript.remove();
"""


def odd(holder, table, **named):
    total = torch.zeros(2)  # </div><img src=x>
    for name in NAMES:
        total = total + getattr(holder, name) * table[name] + named[name]
        setattr(holder, name + "!", name)
    return dict.fromkeys(NAMES, total), types.SimpleNamespace(**named), holder.text


def arguments(text):
    tensors = [{name: torch.full([2], n + 1.0) for name in NAMES} for n in range(3)]
    return (types.SimpleNamespace(**tensors[0], text=text), tensors[1]), tensors[2]


@pytest.fixture(scope="module")
def report():
    explained = torchwick.explain(odd)
    for text in NAMES[1:3]:
        args, kwargs = arguments(text)
        report = explained(*args, **kwargs)
    return report


class Parsed(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def assert_only_text(page):
    parsed = Parsed(page)
    assert parsed.tags.count("script") == 1 and "img" not in parsed.tags and parsed.tags.count("svg") == 2
    assert not parsed.attributes & {"src", "href"}
    assert NAMES[0] in parsed.text and "# </div><img src=x>" in parsed.text


def test_names_stay_text_in_generated_code():
    compiled = torchwick.compile(odd, fullgraph=True)
    for _ in range(25):  # the guards of a hot function are written anew
        (mine, kwargs), (theirs, _) = arguments(NAMES[2]), arguments(NAMES[2])
        got, want = compiled(*mine, **kwargs), odd(*theirs, **kwargs)
        assert_same((got[0], vars(got[1]), got[2], vars(mine[0])), (want[0], vars(want[1]), want[2], vars(theirs[0])))
    assert torchwick.stats(compiled).compiles == 1


def test_names_stay_text_in_reports(report):
    assert len(report.recompiles) == 1 and not report.breaks
    assert "\nraise" not in str(report)
    assert_only_text(report.to_html())


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_in_a_browser(report, tmp_path):
    text = report.to_html(page := tmp_path / "report.html")
    assert page.read_text(encoding="utf-8") == text
    digest = base64.b64encode(hashlib.sha256(POINT.encode()).digest()).decode()
    text = text.replace("script-src", f"script-src 'sha256-{digest}'")
    page.write_text(f"{text}<script>{POINT}</script>", encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync enable-logging=stderr dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = [CHROMIUM, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}/profile", page.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert_only_text(shown.stdout)
    assert 'class="passage lit"' in shown.stdout
    assert "<title>odd - torchwick</title>" in shown.stdout
    assert "CONSOLE" not in shown.stderr  # no error in the script, and nothing that the page's policy refused
