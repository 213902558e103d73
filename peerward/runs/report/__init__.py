"""One offline HTML page from a run or a sweep."""
