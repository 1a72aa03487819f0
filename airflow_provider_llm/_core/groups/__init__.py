"""One answer for each group of rows, through levels of notes that a change buys again only above itself."""
