"""A check's verdicts as JUnit XML and as Markdown. A detail can quote a user's template, so it stays text in both."""

import itertools
import re
from xml.etree import ElementTree

from ..runtime.signature import describe
from .verdicts import Verdicts

MOST_LISTED = 200  # rows of the Markdown table. GitHub drops a job's summary above 1 MiB.
LONGEST_DETAIL = 500

_NOT_XML = re.compile("[^\t\n\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is plain


def as_junit(verdicts: Verdicts) -> str:
    """A suite for each table, a case for each row. An unverified row is skipped, as is a stale one that is allowed."""
    root = ElementTree.Element("testsuites", name="tilefit check")
    for subject, rows in itertools.groupby(verdicts.rows, lambda verdict: verdict.subject):
        suite = ElementTree.SubElement(root, "testsuite", name=subject)
        for verdict in rows:
            case = ElementTree.SubElement(suite, "testcase", classname=subject, name=describe(verdict.stored.shape))
            status, detail = verdict.finding.status, verdict.finding.detail
            if verdicts.fails(verdict):
                ElementTree.SubElement(case, "failure", type=status, message=f"{status}: {detail}").text = detail
            elif status in ("stale", "unverified"):
                ElementTree.SubElement(case, "skipped", message=f"{status}: {detail}")
            elif detail:
                ElementTree.SubElement(case, "system-out").text = f"{status}: {detail}"
    for group in (root, *root):
        for total, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            group.set(total, str(len(group.findall(f".//{tag}"))))
    del root.attrib["skipped"]  # JUnit's schema has it for a suite only
    ElementTree.indent(root)
    return _NOT_XML.sub("\N{REPLACEMENT CHARACTER}", ElementTree.tostring(root, "unicode")) + "\n"


def as_markdown(verdicts: Verdicts) -> str:
    """Lists the rows that there is something to say about, the failures first."""
    lines = ["## tilefit check", "", verdicts.headline]
    notable = sorted((one for one in verdicts.rows if one.finding.detail), key=lambda one: not verdicts.fails(one))
    if notable:
        lines += ["", "| status | table | row | detail |", "| --- | --- | --- | --- |"]
    for verdict in notable[:MOST_LISTED]:
        status = f"**{verdict.finding.status}**" if verdicts.fails(verdict) else verdict.finding.status
        cells = verdict.subject, describe(verdict.stored.shape), verdict.finding.detail[:LONGEST_DETAIL]
        lines.append(f"| {status} | {' | '.join(map(_as_text, cells))} |")
    if len(notable) > MOST_LISTED:
        lines += ["", f"{len(notable) - MOST_LISTED} more rows are in the command's own output."]
    for gpu, commands in verdicts.commands().items():
        code = (f"    {line}" for command in commands for line in command.splitlines())
        lines += ["", f"To tune the failed and stale rows again, run this on the {_as_text(gpu)}:", "", *code]
    return "\n".join(lines) + "\n"


def _as_text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
