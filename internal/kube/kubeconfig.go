package kube

import (
	"errors"
	"fmt"
	"strings"
)

// BadKubeconfig stands in for an error of client-go's kubeconfig parser, which
// can quote tokens and keys. It keeps only the line number.
func BadKubeconfig(parserErr error) error {
	var line int
	_, rest, _ := strings.Cut(parserErr.Error(), "yaml: line ")
	if _, err := fmt.Sscanf(rest, "%d:", &line); err == nil {
		return fmt.Errorf("it is not a kubeconfig: the YAML breaks near line %d", line)
	}
	return errors.New("it is not a kubeconfig, or has a wrong field or the same name twice")
}
