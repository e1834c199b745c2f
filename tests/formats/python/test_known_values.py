"""Sizes that are read from a tensor stay free, and what the code asks about them is checked by the program."""

import pytest
import torch

from freezecli.formats.python.recording.known_values import values_known

EXAMPLE = torch.tensor([4, 6])


class Cropping(torch.nn.Module):
    def forward(self, picture, size):
        with values_known([(size, EXAMPLE)]):
            height, width = (size // 2).tolist()
            cropped = picture[:height, :width]
            return cropped.T if cropped.shape[0] < cropped.shape[1] else cropped


def test_other_sizes_are_answered_unless_they_take_the_other_branch():
    picture = torch.randn(8, 8)

    program = torch.export.export(Cropping(), (picture, EXAMPLE.clone()), strict=False).module()

    assert program(picture, torch.tensor([6, 14])).equal(picture[:3, :7].T)
    with pytest.raises(RuntimeError, match="assertion"):
        program(picture, torch.tensor([14, 6]))
