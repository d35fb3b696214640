mode: selective
