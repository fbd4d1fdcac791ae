"""The list of recent runs, and who hears of their errors."""

from unittest import mock

from tfinspect import history


def test_a_run_that_is_added_again_moves_to_the_front_with_its_number():
    first, second = mock.Mock(), mock.Mock()
    with mock.patch.dict(history._runs, clear=True), mock.patch.object(history, "_listeners", []):
        heard = []
        history.listen(heard.append)
        history.add(first)
        history.add(second)
        numbers = list(history.recent())
        history.add(first)
        history.add(first)
        assert list(history.recent().items()) == [(numbers[1], second), (numbers[0], first)]
    assert heard == [first, second, first, first]
    assert first.source.retire.call_count == second.source.retire.call_count == 1


def test_an_error_goes_to_the_innermost_listener_that_shows_it():
    run, outer, inner = object(), mock.Mock(return_value=True), mock.Mock(side_effect=[True, False])
    with history.showing_errors(outer), history.showing_errors(inner):
        assert history.announce_error(run)
        outer.assert_not_called()
        assert history.announce_error(run)
        outer.assert_called_once_with(run)
    assert not history.announce_error(run)
