"""Files on disk and behind URLs: list, stat, read a range, publish once, retry, download.

    locate(text) ─► Location       LocalPath, or a Url: S3Url, WebUrl, HubUrl, FsspecUrl
    list_files(patterns) ─► InputFile     one version of a file, on disk or (RemoteFile) behind a Url

Code outside this package calls their methods, and never asks which class it has.
"""
