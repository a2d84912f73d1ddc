// Package pin is the form in which the cluster keeps host keys and revocations.
// docs/hosts.md describes it, and every later release must read it.
package pin

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/crypto/ssh"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/kube/listwatch"
)

const (
	// Namespace holds the pins, the revocations and the hosts' shared credential.
	Namespace = "certrotor-hosts"

	// Label marks a pin. Its value is the format's version.
	Label = "certrotor.io/pin"

	version   = "v1"
	keysField = "keys"
)

// Stream selects the pins, of any version, among the ConfigMaps in Namespace.
func Stream(api listwatch.API[*corev1.ConfigMapList]) listwatch.Stream[*corev1.ConfigMap, *corev1.ConfigMapList] {
	return listwatch.Stream[*corev1.ConfigMap, *corev1.ConfigMapList]{API: api, LabelSelector: Label}
}

// A Pin lists the keys that may prove to be one host.
type Pin struct {
	// Fingerprints are sorted, and in the form that ssh-keygen -l prints.
	Fingerprints []string
	Record
	// Err says why the pin cannot be read. It then holds the name, and admits no key.
	Err error
}

// New returns the ConfigMap that pins keys for a Node's name.
func New(name string, keys ...ssh.PublicKey) *corev1.ConfigMap {
	lines := make([]string, len(keys))
	for i, key := range keys {
		lines[i] = string(ssh.MarshalAuthorizedKey(key))
	}
	slices.Sort(lines)
	return &corev1.ConfigMap{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "ConfigMap"},
		ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: Namespace, Labels: map[string]string{Label: version}},
		Data:       map[string]string{keysField: strings.Join(slices.Compact(lines), "")},
	}
}

// Read returns the pin in a ConfigMap, which a person may have written.
func Read(object *corev1.ConfigMap) Pin {
	p := Pin{Record: readRecord(object.Annotations)}
	p.Fingerprints, p.Err = fingerprints(object)
	return p
}

func fingerprints(object *corev1.ConfigMap) (list []string, err error) {
	if found := object.Labels[Label]; found != version {
		return nil, fmt.Errorf("its label %s is %+q, and this release reads %s", Label, found, version)
	}
	for i, line := range strings.Split(object.Data[keysField], "\n") {
		line = strings.TrimSpace(line)
		if line == "" || line[0] == '#' {
			continue
		}
		key, _, options, _, err := ssh.ParseAuthorizedKey([]byte(line))
		if err != nil || len(options) > 0 {
			return nil, fmt.Errorf("line %d of its keys is not a public key in OpenSSH's one-line form", i+1)
		}
		list = append(list, ssh.FingerprintSHA256(key))
	}
	if len(list) == 0 {
		return nil, errors.New("it has no keys")
	}
	slices.Sort(list)
	return slices.Compact(list), nil
}

// AddCommand is what an operator types to admit a waiting host. A Node's name and a fingerprint are safe in a shell.
func AddCommand(name, fingerprint string, replace bool) string {
	command := "certrotor hosts add " + name + " " + fingerprint
	if replace {
		command += " --replace"
	}
	return command
}
