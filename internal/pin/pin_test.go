package pin_test

import (
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/certrotor/certrotor/internal/pin"
)

// Clusters hold these, so every later release must read them.
const (
	key         = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIDtqJ7zOtqQtYqOo0CpvDXNlMhV3HeJDpjrASKGLWdop"
	fingerprint = "SHA256:tAXFyTXI8xtDaujAEcwJslAYc9/6FKcUkd2Lw0xDhPo"
	expires     = "2030-01-02T03:04:05Z"
)

func stored(version, keys string) *corev1.ConfigMap {
	return &corev1.ConfigMap{Data: map[string]string{"keys": keys}, ObjectMeta: metav1.ObjectMeta{
		Labels: map[string]string{"certrotor.io/pin": version}, Annotations: map[string]string{"certrotor.io/certificate-expires": expires},
	}}
}

func TestAPinOfVersionOneIsRead(t *testing.T) {
	p := pin.Read(stored("v1", "# rack 4\r\n"+key+" root@worker-1\r\n\r\n"+key))
	if p.Err != nil || !slices.Equal(p.Fingerprints, []string{fingerprint}) || p.CertificateExpires.Format(time.RFC3339) != expires {
		t.Errorf("got %+v", p)
	}
}

func TestAnUnreadablePinAdmitsNoKey(t *testing.T) {
	for _, object := range []*corev1.ConfigMap{stored("v2", key), stored("v1", ""), stored("v1", key+"\n"+key[:40]), stored("v1", "@revoked "+key)} {
		if p := pin.Read(object); p.Err == nil || p.Fingerprints != nil {
			t.Errorf("%v gives %+v", object.Data, p)
		}
	}
}

func TestARevocationHoldsWhateverItSays(t *testing.T) {
	const value = `{"version":"v1","fingerprints":["` + fingerprint + `"],"certificateExpires":"` + expires + `"}`
	all := pin.ReadRevocations(&corev1.Secret{Data: map[string][]byte{"w1": []byte(value), "w2": []byte("stolen"), "w3": nil}})
	if again := all["w1"].Encode(); len(all) != 3 || string(again) != value {
		t.Errorf("got %+v, and %s", all, again)
	}
}

func TestOnlyAWholeRecordFreesAName(t *testing.T) {
	for value, free := range map[string]bool{
		`{"version":"v1","earlier":{},"free":true}`:                  true,
		`{"version":"v1","earlier":{}}`:                              false,
		`{"version":"v1","free":true}`:                               false,
		`{"version":"v2","earlier":{},"free":true}`:                  false,
		`{"version":"v1","earlier":{},"free":true,"fingerprints":1}`: false,
	} {
		all := pin.ReadRevocations(&corev1.Secret{Data: map[string][]byte{"w1": []byte(value)}})
		if all.Blocks("w1") == free || all.Reuses("w1") != free || all.Blocks("w2") || all.Reuses("w2") {
			t.Errorf("%s gives %+v", value, all)
		}
	}
}
