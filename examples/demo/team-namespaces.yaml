apiVersion: v1
kind: List
items:
  - {apiVersion: v1, kind: Namespace, metadata: {name: inference, labels: {gpus: company, team: inference}}}
  - {apiVersion: v1, kind: Namespace, metadata: {name: nlp, labels: {gpus: company, team: nlp}}}
  - {apiVersion: v1, kind: Namespace, metadata: {name: robotics, labels: {gpus: company, team: robotics}}}
  - {apiVersion: v1, kind: Namespace, metadata: {name: interns, labels: {gpus: company, team: nlp, role: intern}}}
