"""The Triton ops run the networks of BART, mBART and NLLB as the reference does."""

import pytest
from factories import make_random_model, make_random_sources

from tulkur.checkpoints.converters import bart
from tulkur.networks.framing import Framing
from tulkur.search.settings import SearchSettings
from tulkur.translation.engine import InferenceEngine
from tulkur.translation.settings import ModelSettings

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding rows are undefined


@pytest.mark.parametrize(
    ("fields", "framing"),
    [
        (bart.BART_FIELDS, Framing(source_bos_token=5, target_bos_token=5)),
        (bart.M2M100_FIELDS, Framing(source_tag="first")),
    ],
)
def test_search_matches_the_reference(kernel_device, fields, framing):
    model = make_random_model(layers=1, **fields)
    model.config = model.config.replace(framing=framing)
    sources = [
        [7 + index, 6, *ids] for index, ids in enumerate(make_random_sources(model, 2, 0, 5))
    ]
    expected, actual = (
        InferenceEngine([model], ModelSettings(device=device, precision="float32")).search(
            sources, SearchSettings(beam=2, max_length=3)
        )
        for device in ("cpu", kernel_device)
    )
    for (hypothesis,), (reference,) in zip(actual, expected, strict=True):
        assert hypothesis.ids == reference.ids
        assert hypothesis.score == pytest.approx(reference.score, abs=2e-3)
