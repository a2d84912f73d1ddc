package signer

import (
	"cmp"
	"crypto/sha256"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/certrotor/certrotor/csr"
	"github.com/certrotor/certrotor/internal/authority"
	"github.com/certrotor/certrotor/internal/pemfile"
)

// The further keys of a Secret whose CA is ours.
const (
	scheduleKey             = "certrotor-schedule"
	nextCertKey, nextKeyKey = "next.crt", "next.key"
	previousKey             = "previous.crt"
)

// lifetimesPerCA lets the last certificate end before its CA, which stops signing with a sixth of its life left.
const lifetimesPerCA = 6

// A schedule is what replicas share about a CA of ours. It is format version 1.
type schedule struct {
	Version int `json:"v"`
	// SHA256 is that of tls.crt. Any other CA there was given.
	SHA256 string `json:"sha256"`
	// Longest is the longest lifetime, in seconds, that a replica has had for this CA's certificates.
	Longest int64 `json:"longest"`
	// SwitchAt is when the next CA begins to sign, and RetireAt when the previous one leaves the bundle.
	SwitchAt time.Time `json:"switchAt,omitzero"`
	RetireAt time.Time `json:"retireAt,omitzero"`
}

func fingerprint(certPEM []byte) string { return fmt.Sprintf("%x", sha256.Sum256(certPEM)) }

func isOwn(data map[string][]byte) bool {
	var s schedule
	return json.Unmarshal(data[scheduleKey], &s) == nil && s.SHA256 == fingerprint(data[certKey])
}

// A renewal decides what is due for a CA of ours. It does no I/O.
type renewal struct {
	name string
	// lifetime is that of a CA, and longest that of a certificate.
	lifetime, longest time.Duration
	now               time.Time
	// isPublished means that every target has the Secret's bundle.
	isPublished bool
}

// advance takes the step that is due in a Secret that is ours or new, and names it. It returns "" if none is due.
func (r renewal) advance(secret *corev1.Secret) (step string, err error) {
	if secret.Data == nil {
		secret.Data = map[string][]byte{}
	}
	data, s := secret.Data, schedule{Version: 1}
	if _ = json.Unmarshal(data[scheduleKey], &s); s.Version != 1 {
		return "", errors.New("its CA takes a newer certrotor to renew")
	}
	current, _ := pemfile.ParseBundle(data[certKey])
	ca := cmp.Or(append(current.Certificates, new(x509.Certificate))...)
	left, longest := ca.NotAfter.Sub(r.now), int64(r.longest.Seconds())
	_, nextErr := parseCA(data[nextCertKey], data[nextKeyKey], nil)
	switch hasNext := nextErr == nil; {
	case len(current.Certificates) == 0:
		step, s.Longest = "made a CA", longest
		data[certKey], data[keyKey], err = r.makeCA()
	case longest > s.Longest:
		step, s.Longest = "recorded a longer lifetime", longest
	case data[previousKey] != nil && !r.now.Before(s.RetireAt):
		step, s.RetireAt = "retired the previous CA", time.Time{}
		delete(data, previousKey)
	case !hasNext && left <= min(r.lifetime, ca.NotAfter.Sub(ca.NotBefore))/3:
		step, s.SwitchAt = "made the next CA", time.Time{}
		data[nextCertKey], data[nextKeyKey], err = r.makeCA()
	case hasNext && left > 0 && s.SwitchAt.IsZero() && r.isPublished:
		step, s.SwitchAt = "published the next CA", r.now.Add(left/2)
	case hasNext && (left <= 0 || !s.SwitchAt.IsZero() && !r.now.Before(s.SwitchAt) && r.isPublished && data[previousKey] == nil):
		// The extra tenth covers a replica that has not seen the switch yet.
		lastCertificate := time.Duration(s.Longest) * time.Second * 11 / 10
		step, s = "switched to the next CA", schedule{Version: 1, Longest: longest, RetireAt: r.now.Add(min(left, lastCertificate))}
		data[previousKey], data[certKey], data[keyKey] = data[certKey], data[nextCertKey], data[nextKeyKey]
		delete(data, nextCertKey)
		delete(data, nextKeyKey)
	default:
		return "", nil
	}
	s.SHA256 = fingerprint(data[certKey])
	data[scheduleKey], _ = json.Marshal(s)
	data[bundleKey] = slices.Concat(data[certKey], data[nextCertKey], data[previousKey])
	return step, err
}

// makeCA gives each CA another name, since some clients find an issuer by that alone.
func (r renewal) makeCA() (certPEM, keyPEM []byte, err error) {
	key, err := csr.P256.Generate()
	if err != nil {
		return nil, nil, err
	}
	// A common name has at most 64 characters.
	ca, err := authority.New(fmt.Sprintf("%.43s %s", r.name, r.now.UTC().Format(time.RFC3339)), key, r.lifetime)
	if err != nil {
		return nil, nil, err
	}
	keyPEM, err = pemfile.EncodeKey(key)
	return pemfile.EncodeCertificates(ca.Cert.Raw), keyPEM, err
}
