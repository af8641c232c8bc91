import pytest

from genloop.executor.capture import MAX_GRAPHS, STEPS_BEFORE_CAPTURE, CapturePolicy


@pytest.fixture
def released():
    return []


@pytest.fixture
def policy(released):
    return CapturePolicy(released.append)


def capture(policy, owner, shape):
    """The id of the graph, which must come after exactly the expected number of ordinary steps."""
    *before, graph_id = (policy.graph_for(owner, shape, int) for _ in range(STEPS_BEFORE_CAPTURE + 1))
    assert before == [None] * STEPS_BEFORE_CAPTURE
    assert graph_id > 0
    return graph_id


def test_each_shape_and_set_of_buffers_is_captured_once(policy, released):
    owners = policy.new_owner(), policy.new_owner()
    graphs = {(owner, shape): capture(policy, owner, shape) for owner in owners for shape in (1, 4)}
    assert len(set(graphs.values())) == 4
    assert {key: policy.graph_for(*key, pytest.fail) for key in graphs} == graphs
    assert not released


def test_growth_releases_the_old_graphs_and_captures_anew(policy, released):
    old, other = policy.new_owner(), policy.new_owner()
    gone, kept = [capture(policy, old, shape) for shape in (1, 2)], capture(policy, other, 1)
    policy.retire(old)
    assert not released  # a finalizer may not touch the session
    assert capture(policy, policy.new_owner(), 1) not in [*gone, kept]
    assert released == gone


def test_the_graph_unused_for_longest_goes(policy, released):
    ids = [capture(policy, 0, shape) for shape in range(MAX_GRAPHS)]
    policy.graph_for(0, 0, pytest.fail)
    capture(policy, 0, "another")
    assert released == [ids[1]]


def test_too_many_shapes_in_rotation_are_never_captured(policy):
    assert not any(policy.graph_for(0, shape, pytest.fail) for _ in range(5) for shape in range(MAX_GRAPHS + 1))


def test_a_failed_capture_is_tried_again(policy):
    def fail(graph_id):
        raise MemoryError

    with pytest.raises(MemoryError):
        for _ in range(STEPS_BEFORE_CAPTURE + 1):
            policy.graph_for(0, 1, fail)
    capture(policy, 0, 1)


def test_policies_of_one_session_share_no_id_and_leave_no_graph(policy, released):
    other = CapturePolicy(released.append)
    first = capture(other, 0, 1)
    del other
    assert released == [first]
    assert capture(policy, 0, 1) != first
