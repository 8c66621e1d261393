from slotviz.loops.pacing import Pacer


def test_looks_delay_a_frame_but_not_without_end():
    pacer = Pacer(None, 0.01)
    pacer.framed(0.001)
    for _ in range(12):
        pacer.looked(0.02)
    pacer.trained = 7.0
    assert not pacer.frame_due(0, 0)
    pacer.trained = 9.0
    assert pacer.frame_due(0, 0)
