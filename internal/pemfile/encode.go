package pemfile

import "encoding/pem"

// EncodeCertificates returns one block for each DER certificate.
func EncodeCertificates(ders ...[]byte) []byte {
	var text []byte
	for _, der := range ders {
		text = append(text, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})...)
	}
	return text
}
