---
apiVersion: v1
kind: Node
metadata:
  name: east-1
status:
  addresses:
    - {type: InternalIP, address: 127.80.1.1}
  conditions:
    - {type: Ready, status: "True"}
---
apiVersion: v1
kind: Node
metadata:
  name: east-2
status:
  addresses:
    - {type: InternalIP, address: 127.80.1.2}
  conditions:
    - {type: Ready, status: "True"}
