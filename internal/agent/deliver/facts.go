package deliver

import (
	"crypto/sha256"
	"crypto/tls"
	"fmt"
	"strings"
	"time"

	"github.com/certrotor/certrotor/internal/chain"
	"github.com/certrotor/certrotor/internal/names"
)

// facts are the environment variables that a hook gets.
func (d *Delivery) facts(pair *tls.Certificate) []string {
	certFile, keyFile := d.config.CertFile, d.config.KeyFile
	if d.config.Dir != "" {
		certFile, keyFile = d.in(CertName), d.in(KeyName)
	}
	leaf := chain.Leaf(pair)
	subject, all := leaf.Subject.String(), names.Of(leaf).Alternative()
	fitting := all[:countFitting(all)]
	// An environment cannot hold the NUL that a certificate's names can.
	text := strings.NewReplacer("\x00", "?").Replace
	facts := []string{
		"CERT_NAME=" + d.config.Name, "CERT_FILE=" + certFile, "CERT_KEY_FILE=" + keyFile,
		"CERT_SUBJECT=" + text(subject[:min(len(subject), longestVariable)]), "CERT_NAMES=" + text(strings.Join(fitting, ",")),
		"CERT_SERIAL=" + leaf.SerialNumber.Text(16), fmt.Sprintf("CERT_SHA256=%x", sha256.Sum256(leaf.Raw)),
		"CERT_NOT_AFTER=" + leaf.NotAfter.UTC().Format(time.RFC3339),
	}
	if omitted := len(all) - len(fitting); omitted > 0 {
		facts = append(facts, fmt.Sprint("CERT_NAMES_OMITTED=", omitted))
	}
	return facts
}

// countFitting returns how many of the names fit in one variable.
func countFitting(names []string) int {
	length := -1
	for i, name := range names {
		length += len(",") + len(name)
		if length > longestVariable {
			return i
		}
	}
	return len(names)
}
