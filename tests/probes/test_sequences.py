import numpy as np
import pytest

from layertap.probes import AttentionFitter, TokenSequences, fit_logistic, fit_probe


def split_sequences(tokens, lengths):
    return np.split(tokens, np.cumsum(lengths)[:-1])


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("selection", [slice(5, 90), np.arange(200) % 3 == 0, np.array([7, 3, 3, 199])])
def test_batches_contain_each_selected_sequence_once(make_sequences, make_stream, is_streamed, selection):
    sequences = make_sequences(200, 10, 4, signal=0)[0]
    arrays = split_sequences(sequences.read_tokens(), sequences.lengths)
    expected = [arrays[index] for index in np.arange(200)[selection]]
    selected = (make_stream(sequences) if is_streamed else sequences)[selection]
    assert np.array_equal(selected.split_tokens(), np.concatenate(expected))
    for batches in (selected.iter_batches(), selected.iter_shuffled_batches(8, np.random.default_rng(0))):
        order = []
        for indices, tokens in batches:
            assert np.array_equal(tokens, np.concatenate([expected[index] for index in indices]))
            order += indices.tolist()
        assert sorted(order) == list(range(len(expected)))


def test_reads_are_ascending_and_bounded_and_shuffling_mixes_distant_sequences(make_sequences, make_stream):
    sequences = make_stream(make_sequences(2000, 10, 4, signal=0)[0], reads := [])
    assert reads == []
    batches = [indices for indices, _ in sequences.iter_shuffled_batches(32, np.random.default_rng(0))]
    assert all((np.diff(rows) > 0).all() and 16 * len(rows) <= sequences.max_bytes // 4 for rows in reads)
    assert sum(map(len, reads)) == sequences.lengths.sum()
    assert np.median([np.ptp(indices) for indices in batches]) > 1500


def test_tokens_that_fit_are_read_once():
    reads = []
    sequences = TokenSequences.from_reader(lambda rows: reads.append(rows) or np.ones((len(rows), 3)), [2, 5], 3)
    assert [sequences[index : index + 1].read_tokens().shape for index in (1, 0)] == [(5, 3), (2, 3)]
    assert len(reads) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TokenSequences.from_array(np.ones((3, 2)), [3, 0]), "positive integers"),
        (lambda: TokenSequences.from_array(np.ones((3, 2)), [1.5, 1.5]), "positive integers"),
        (lambda: TokenSequences.from_array(np.ones((3, 2)), [2, 2]), r"sum\(lengths\)=4"),
        (lambda: TokenSequences.from_reader(lambda rows: np.ones((3, 2)), [2, 2], 2), "read must return shape"),
        (lambda: fit_probe(fit_logistic, TokenSequences.from_array(np.eye(3), [1, 2]), [0, 1]), "AggregatingFitter"),
        (lambda: fit_probe(AttentionFitter(), np.eye(2), [0, 1]), "must be TokenSequences"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
