import random

import pytest

from wdsgen.inputs.tables.spreadsheet import as_text_cell, from_text_cell


@pytest.mark.parametrize("start", ["=", "+", "-", "@", "\t", "\r", '"', "\uff1d"])
@pytest.mark.parametrize("before", ["", "  ", "\u00a0", "\n", "\ufeff", "'", "''", '"', " ' "])
def test_a_cell_that_could_be_a_formula_is_marked(before, start):
    text = f"{before}{start}SUM(1,2)"
    assert as_text_cell(text) == "'" + text


@pytest.mark.parametrize("text", ["", " ", "'", "a cat", "'tis a cat", "1+1=2", "a@b.c", ' a "cat"', "猫"])
def test_other_text_is_left_alone_in_both_directions(text):
    assert as_text_cell(text) == from_text_cell(text) == text


def test_any_text_comes_back_from_its_cell():
    generator = random.Random(0)
    for _ in range(20_000):
        text = "".join(generator.choices("''' \"=+-@\t\r\n\ufeffa1", k=generator.randrange(7)))
        cell = as_text_cell(text)
        assert from_text_cell(cell) == text
        assert not cell.lstrip().startswith(tuple('=+-@"')) and not cell.startswith(("\t", "\r"))
