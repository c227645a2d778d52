---
apiVersion: v1
kind: Node
metadata:
  name: west-1
status:
  addresses:
    - {type: InternalIP, address: 127.80.2.1}
  conditions:
    - {type: Ready, status: "True"}
---
apiVersion: v1
kind: Node
metadata:
  name: west-2
status:
  addresses:
    - {type: InternalIP, address: 127.80.2.2}
  conditions:
    - {type: Ready, status: "True"}
