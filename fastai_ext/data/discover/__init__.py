"""Every guess about a data set: its folders, its pairs and what its masks mean."""
