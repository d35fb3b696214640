kind: loop
