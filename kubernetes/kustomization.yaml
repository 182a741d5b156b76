# kubectl apply -k kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - daemonset.yaml
images:
  # The name that the image has when it is loaded on a node. If you push the image to a registry,
  # put its name there in newName.
  - name: execfs
    newName: localhost/execfs
    newTag: 0.2.0
