from exporting import fuzz_layouts


def test_random_views_and_writes_agree_with_eager():
    counts = fuzz_layouts.fuzz(range(25))
    assert not counts["FAILED"] and counts["agreed"] > 2 * counts["refused"]
