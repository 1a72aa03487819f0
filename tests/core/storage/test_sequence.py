from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.sequence import NumberedFiles


def test_a_number_goes_to_its_first_writer(tmp_path):
    files = NumberedFiles(Location.local(tmp_path))
    assert files.latest() is None
    assert [files.create(1, b"first"), files.create(1, b"second")] == [True, False]
    assert files.latest() == (1, b"first")


def test_numbers_are_ordered_by_value_and_other_files_are_passed_over(tmp_path):
    files = NumberedFiles(Location.local(tmp_path), prefix="round-", digits=1)
    for number in (10, 9, 0):
        files.create(number, b"%d" % number)
    for name in ("11.json", "round-12.json.draft", "below/round-13.json"):
        (files.folder / name).write(b"")
    assert (files.numbers(), files.latest()) == ([0, 9, 10], (10, b"10"))
    files.delete([9, 10])
    assert files.latest() == (0, b"0")
