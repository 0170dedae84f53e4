"""The comparison page: a row for each prompt, a column for each adapter. It runs no script and fetches nothing."""

from collections.abc import Mapping
from html import escape
from statistics import fmean

from rlserve.evaluation.folder import Column, Record, Task

_POLICY = "default-src 'none'; img-src 'self' file:; media-src 'self' file:; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }
body { margin: 1.5rem }
h1 { font-size: 1.3rem; margin: 0 }
h1, p, th, figcaption { overflow-wrap: anywhere }
table { border-collapse: collapse }
th, td { padding: .6rem; text-align: left; vertical-align: top; border-bottom: 1px solid #8884 }
figure { display: inline-block; width: 200px; max-width: 100%; margin: 0 .4rem .4rem 0; vertical-align: top }
img, video { display: block; width: 100%; border-radius: 4px }
th img { width: 140px; margin-top: .4rem }
small, figcaption, p { font-size: .85rem; font-weight: normal; color: color-mix(in srgb, CanvasText 70%, Canvas) }
small, figcaption span { display: block }
#summary { overflow-x: auto; margin-bottom: 1.5rem }
#summary th { min-width: 4.5rem }
#summary td { font-variant-numeric: tabular-nums }
#samples thead th { position: sticky; top: 0; z-index: 1; background: Canvas }
#samples tbody th { font-weight: normal; width: 16rem; min-width: 9rem; white-space: pre-wrap }
#samples td { min-width: 200px }
@media (max-width: 760px) {
  body { margin: .75rem }
  th, td { padding: .4rem }
  #samples, #samples tbody { display: block }
  #samples thead { display: none }
  #samples tr { display: grid; grid-template-columns: repeat(2, minmax(0, 1fr)); border-top: 1px solid #8884 }
  #samples tbody th { grid-column: 1 / -1; width: auto; border: 0 }
  #samples td { min-width: 0; border: 0 }
  #samples td::before { content: attr(data-column); display: block; font-weight: bold; overflow-wrap: anywhere }
}
"""
Results = Mapping[Column, Mapping[int, Record]]


def means(task: Task, results: Results) -> tuple[int, dict[Column, dict[str, float]]]:
    """How many images every column has, and each column's mean of each reward and named output over just those."""
    shared = [i for i in task.indices if all(i in records for records in results.values())]
    by_column = {}
    for column, records in results.items():
        scores = [records[i]["rewards"] for i in shared]
        names = dict.fromkeys(name for each in scores for name in each)  # an image may lack a named output
        by_column[column] = {name: fmean(each[name] for each in scores if name in each) for name in names}
    return len(shared), by_column


def render(task: Task, results: Results) -> str:
    done, total = sum(map(len, results.values())), len(results) * len(task.indices)
    kind = "video" if any("video" in record for each in results.values() for record in each.values()) else "image"
    facts = [f"{done} of {total} {kind}s", *(f"{key} {value}" for key, value in task.options.items())]
    titles = (f"{escape(column.label)}<small>{escape(column.digest or 'no adapter')}</small>" for column in results)
    heads = "".join(f'<th scope="col">{title}</th>' for title in titles)
    rows = []
    for row, prompt in enumerate(task.prompts):
        indices = range(row * task.n, (row + 1) * task.n)
        cells = "".join(
            f'<td data-column="{escape(column.label)}">{"".join(_figure(records.get(i)) for i in indices)}</td>'
            for column, records in results.items()
        )
        negative = task.negative_prompts and task.negative_prompts[row]
        label = escape(prompt) + (f"<small>negative: {escape(negative)}</small>" if negative else "")
        label += "".join(f'<img src="{file}" alt="input image" loading="lazy">' for file in task.input_files(row))
        rows.append(f'<tr><th scope="row" dir="auto">{label}</th>{cells}</tr>\n')
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(" · ".join(column.label for column in results))}</title>
<style>{_STYLE}</style>
<h1>{escape(task.model)}</h1>
<p>{escape(" · ".join(facts))}</p>
{_summary(task, results, kind)}
<table id="samples">
<thead><tr><th scope="col">Prompt</th>{heads}</tr></thead>
<tbody>
{"".join(rows)}</tbody>
</table>
</html>
"""


def _summary(task: Task, results: Results, kind: str) -> str:
    shared, by_column = means(task, results)
    kinds = {label: "served reward" if name in task.served else "reward" for name, label in task.labels.items()}
    kinds |= {name: "output" for found in by_column.values() for name in found if name not in kinds}
    heads = "".join(f'<th scope="col">{escape(name)}<small>mean {each}</small></th>' for name, each in kinds.items())
    rows = []
    for column, found in by_column.items():
        cells = "".join(f"<td>{f'{found[name]:.4g}' if name in found else '–'}</td>" for name in kinds)
        count = f"{len(results[column])} of {len(task.indices)}"
        rows.append(f'<tr><th scope="row">{escape(column.label)}</th><td>{count}</td>{cells}</tr>\n')
    note = f"<p>Each mean is over the {shared} {kind}{'s' * (shared != 1)} that every column has.</p>"
    return f"""<section id="summary"><table>
<thead><tr><th scope="col">Column</th><th scope="col">{kind.title()}s</th>{heads}</tr></thead>
<tbody>
{"".join(rows)}</tbody>
</table>{note if task.rewards else ""}</section>"""


def _figure(record: Record | None) -> str:
    if record is None:
        return "<figure><figcaption>not made yet</figcaption></figure>"
    file = escape(record["file"])
    lines = [f"seed {record['seed']}", *(f"{label} {score:.4g}" for label, score in record["rewards"].items())]
    caption = "".join(f"<span>{escape(line)}</span>" for line in lines)
    picture = f'<a href="{file}"><img src="{file}" alt="{escape(record["prompt"])}" loading="lazy"></a>'
    if "video" in record:
        picture = f'<video src="{escape(record["video"])}" poster="{file}" controls loop muted preload="none"></video>'
    return f"<figure>{picture}<figcaption>{caption}</figcaption></figure>"
