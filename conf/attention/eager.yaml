backend: eager
