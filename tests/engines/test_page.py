from pathlib import Path

from tests.engines.snippets import PAGE, SNIPPETS


def test_every_snippet_of_the_page_has_a_test():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    assert len(SNIPPETS) == PAGE.read_text().count("```python")
    assert [heading for heading in SNIPPETS if f'"{heading}"' not in tests] == []
