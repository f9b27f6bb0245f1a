"""Reports as JUnit XML, which CI systems show as tests."""

import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from nightgate.checks.results import CheckResult, Report

# XML 1.0 has no way to write these, even as entities.
ILLEGAL_XML_CHARACTERS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
TAGS_BY_TOTAL = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def write_junit(reports: Sequence[tuple[str, Report]], file: Path) -> None:
    """Write a suite per report and a test case per check. Only blocking results fail."""
    root = Element("testsuites", name="nightgate")
    for label, report in reports:
        name = _escape_illegal_characters(f"{report.dataset} {label}")
        suite = SubElement(root, "testsuite", name=name)
        suite.extend(_build_test_case(result, name) for result in report.checks)
        if messages := [*(cause.message for cause in report.causes), *report.notes]:
            SubElement(suite, "system-out").text = _escape_illegal_characters("\n".join(messages))
    for group in (root, *root):
        group.set("tests", str(len(group.findall(".//testcase"))))
        for total, tag in TAGS_BY_TOTAL.items():
            group.set(total, str(len(group.findall(f".//testcase/{tag}"))))
    indent(root)
    file.parent.mkdir(parents=True, exist_ok=True)
    ElementTree(root).write(file, encoding="utf-8", xml_declaration=True)


def _build_test_case(result: CheckResult, suite: str) -> Element:
    case = Element("testcase", classname=suite, name=_escape_illegal_characters(result.name))
    message = _escape_illegal_characters(result.message)
    if result.is_blocking:
        tag = "error" if result.status == "broken" else "failure"
        SubElement(
            case, tag, message=message, type=_escape_illegal_characters(result.type)
        ).text = message
    elif result.status == "skipped":
        SubElement(case, "skipped", message=message)
    elif result.is_warning:
        SubElement(case, "system-out").text = f"Warning: {message}"
    return case


def _escape_illegal_characters(text: str) -> str:
    return ILLEGAL_XML_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
