collect_ignore = ["chapters"]  # earlier versions of files, which run only as part of their step
