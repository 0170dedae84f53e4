"""The comparison page: a row for each prompt, a column for each adapter. It runs no script and fetches nothing."""

from collections.abc import Iterable, Mapping
from html import escape
from statistics import fmean

from rlserve.evaluation.folder import Column, Record, Task
from rlserve.rewards import redact

_POLICY = "default-src 'none'; img-src 'self' file:; media-src 'self' file:; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }
body { margin: 1.5rem }
h1 { font-size: 1.3rem; margin: 0; overflow-wrap: anywhere }
table { border-collapse: collapse }
th, td { padding: .6rem; text-align: left; vertical-align: top; border-bottom: 1px solid #8884 }
thead th { position: sticky; top: 0; background: Canvas }
tbody th { font-weight: normal; width: 16rem; min-width: 9rem; white-space: pre-wrap; overflow-wrap: anywhere }
figure { display: inline-block; margin: 0 .4rem .4rem 0 }
img, video { display: block; width: 200px; border-radius: 4px }
th img { width: 140px; margin-top: .4rem }
small, figcaption, p { font-size: .85rem; font-weight: normal; opacity: .75 }
small { display: block }
"""


def mean_reward(records: Iterable[Record]) -> float | None:
    rewards = [record["reward"] for record in records if record["reward"] is not None]
    return fmean(rewards) if rewards else None


def render(task: Task, results: Mapping[Column, Mapping[int, Record]]) -> str:
    done, total = sum(map(len, results.values())), len(results) * len(task.indices)
    reward = task.reward and redact(task.reward)
    settings = {**task.options, "served reward" if task.reward_is_served else "reward": reward}
    videos = any("video" in record for records in results.values() for record in records.values())
    facts = [
        f"{done} of {total} {'videos' if videos else 'images'}",
        *(f"{key} {value}" for key, value in settings.items() if value is not None),
    ]
    heads = "".join(_head(column, records) for column, records in results.items())
    rows = []
    for row, prompt in enumerate(task.prompts):
        indices = range(row * task.n, (row + 1) * task.n)
        cells = ("".join(_figure(records.get(i)) for i in indices) for records in results.values())
        negative = task.negative_prompts and task.negative_prompts[row]
        label = escape(prompt) + (f"<small>negative: {escape(negative)}</small>" if negative else "")
        label += "".join(f'<img src="{file}" alt="input image" loading="lazy">' for file in task.input_files(row))
        rows.append(f'<tr><th scope="row" dir="auto">{label}</th><td>{"</td><td>".join(cells)}</td></tr>\n')
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(" · ".join(column.label for column in results))}</title>
<style>{_STYLE}</style>
<h1>{escape(task.model)}</h1>
<p>{escape(" · ".join(facts))}</p>
<table>
<thead><tr><th scope="col">Prompt</th>{heads}</tr></thead>
<tbody>
{"".join(rows)}</tbody>
</table>
</html>
"""


def _head(column: Column, records: Mapping[int, Record]) -> str:
    mean = mean_reward(records.values())
    notes = [column.digest or "no adapter", *([] if mean is None else [f"mean reward {mean:.4g}"])]
    return f'<th scope="col">{escape(column.label)}{"".join(f"<small>{escape(each)}</small>" for each in notes)}</th>'


def _figure(record: Record | None) -> str:
    if record is None:
        return "<figure><figcaption>not made yet</figcaption></figure>"
    file = escape(record["file"])
    reward = record["reward"]
    caption = escape(f"seed {record['seed']}" + ("" if reward is None else f" · reward {reward:.4g}"))
    picture = f'<a href="{file}"><img src="{file}" alt="{escape(record["prompt"])}" loading="lazy"></a>'
    if "video" in record:
        picture = f'<video src="{escape(record["video"])}" poster="{file}" controls loop muted preload="none"></video>'
    return f"<figure>{picture}<figcaption>{caption}</figcaption></figure>"
