kind: mlflow
