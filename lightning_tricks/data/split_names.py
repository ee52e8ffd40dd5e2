"""What the splits are called, in every kind of dataset."""

#: Each split, and the words that name it in a folder or a file.
SPLIT_NAMES = {
    "train": ("train", "training", "trainset", "trainingset"),
    "val": ("val", "valid", "validation", "valset", "validset", "validationset"),
    "test": ("test", "testing", "testset", "testingset"),
}
SPLITS = tuple(SPLIT_NAMES)
HELD_OUT = "val", "test"
