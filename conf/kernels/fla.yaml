fla: true
