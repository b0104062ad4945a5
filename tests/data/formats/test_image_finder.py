from fastai_ext.data.formats.image_finder import ImageFinder


def test_a_frame_of_another_sequence_does_not_stand_in_for_a_missing_one(tmp_path):
    (tmp_path / "seq2").mkdir()
    (frame := tmp_path / "seq2" / "0.jpg").touch()
    finder = ImageFinder(tmp_path, None)
    names = ["seq1/0.jpg", "seq2/0.jpg", "C:\\old\\0.jpg"]
    assert [finder.find(name, tmp_path / "a.json", None) for name in names] == [None, frame, frame]
