kind: graphs
