from fastai_ext.data.formats.image_finder import ImageFinder


def test_a_frame_of_another_sequence_does_not_stand_in_for_a_missing_one(tmp_path):
    (tmp_path / "seq2").mkdir()
    (frame := tmp_path / "seq2" / "0.jpg").touch()
    finder = ImageFinder(tmp_path, None)
    names = ["seq1/0.jpg", "seq2/0.jpg", "C:\\old\\0.jpg"]
    assert [finder.find(name, tmp_path / "a.json", None) for name in names] == [None, frame, frame]


def test_many_images_of_one_name_are_told_apart_by_their_folders(tmp_path):
    for number in range(20):
        (folder := tmp_path / f"case{number}" / "img").mkdir(parents=True)
        (folder / "0.jpg").touch()
    finder, image = ImageFinder(tmp_path, None), tmp_path / "case7/img/0.jpg"
    assert finder.find("C:\\old\\case7\\img\\0.jpg", tmp_path / "all.json", None) == image
    for name in ("0.jpg", "0", "img/0.jpg", "../img/0.jpg"):
        assert finder.find(name, tmp_path / "case7/ann/0.json", None) == image
