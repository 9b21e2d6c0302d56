"""Run folders written by hand, so that a test chooses every number in them, and a reader of pages."""

import json
from html.parser import HTMLParser

import yaml

from burnish.runs import Run

MARKUP = '</title></style><script>document.title="run"</script><img src=x onerror=alert(1)> "&amp; {{ 7 * 7 }}'

FINISHED = {
    "metric": "chrf",
    "before": {"chrf": 41.2, "bleu": 7.5},
    "after": {"chrf": 63.4, "bleu": 30.1},
    "last": {"chrf": 58.9, "bleu": 28.8},
    "intervals": {"before": [38.1, 44.3], "after": [60.2, 66.6], "last": [55.5, 62.7]},
    "gain_intervals": {"after": [18.3, 26.4], "last": [13.0, 21.0]},
    "verdict": "better",
    "last_verdict": "better",
    "measured_on": "validation",
    "released_step": 6,
    "verified": True,
    "evaluations": {"before": "val-step-000000.json", "after": "val-step-000006.json", "last": "val-step-000009.json"},
}


def training(losses, stage="main", start=1):
    return [{"step": step, "stage": stage, "kind": "training", "loss": loss} for step, loss in enumerate(losses, start)]


def write_run(path, history=None, examples=None, config=None, files=None, **summary):
    """`examples` are by step, and `files` are further JSON files by name."""
    history = training([3, 2, 2.5, 1.5, 1.2, 1, 0.9, 0.8, 0.8]) if history is None else history
    summary = {"format": 1, "recipe": "seq2seq", "status": "done", "steps": 9, "seconds": 12.0} | summary
    evaluations = {f"evaluations/val-step-{step:06d}.json": {"examples": own} for step, own in (examples or {}).items()}
    (path / "evaluations").mkdir(parents=True, exist_ok=True)
    for name, content in {"summary.json": summary, **evaluations, **(files or {})}.items():
        (path / name).write_text(json.dumps(content))
    (path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in history))
    (path / "config.yaml").write_text(yaml.safe_dump({"recipe": summary["recipe"], **(config or {})}))
    return Run(path)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self._texts = [], []
        self.feed(html)
        self.text = " ".join("".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if not self.tags or self.tags[-1][0] != "style":
            self._texts.append(data)

    def assert_inert(self):
        """No script, no handler, and no address that leaves the page."""
        for tag, attributes in self.tags:
            assert tag != "script" and not any(name.startswith("on") for name in attributes)
            assert all(attributes.get(name, "#").startswith(("#", "data:")) for name in ("src", "href"))
