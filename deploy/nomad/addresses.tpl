{{ range nomadService "%s" -}}
{{ if .Address | contains ":" }}[{{ .Address }}]{{ else }}{{ .Address }}{{ end }}:{{ .Port }}
{{ end -}}
