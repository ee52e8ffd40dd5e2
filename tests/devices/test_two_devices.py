from tests.helpers import run_on_two_ranks


def test_collectives_get_device_tensors_during_and_after_fit(tmp_path):
    assert run_on_two_ranks("tests.devices.two_ranks", tmp_path).count("are done") == 2
