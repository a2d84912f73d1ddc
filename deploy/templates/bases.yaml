{{- range $option, $files := dict "bootstrap" "bootstrap/*.yaml" "caReader" "ca-reader/*.yaml" "hostKeys" "hosts/*.yaml" }}
{{- if (get $.Values $option).enabled }}
{{- include "certrotor.base" (dict "root" $ "files" $files) }}
{{- end }}
{{- end }}
