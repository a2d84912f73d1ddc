package signer

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"iter"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/certrotor/certrotor/internal/disk"
	"github.com/certrotor/certrotor/internal/filewatch"
	"github.com/certrotor/certrotor/internal/kube"
	"github.com/certrotor/certrotor/internal/kube/listwatch"
	"github.com/certrotor/certrotor/internal/latest"
	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/internal/retry"
	"github.com/certrotor/certrotor/trust"
)

// The keys of a Secret, and the files of a folder.
const certKey, keyKey, bundleKey = corev1.TLSCertKey, corev1.TLSPrivateKeyKey, "ca.crt"

func newSource(config Config, conn *kube.Conn, publisher *trust.Syncer) (source, error) {
	kind, place, _ := strings.Cut(config.CA, ":")
	namespace, name, _ := strings.Cut(place, "/")
	switch {
	case slices.ContainsFunc(config.Publish, func(target trust.Target) bool { return overlaps(target, kind, place) }):
		return nil, errors.New("the bundle cannot be published where the CA is kept; name another target")
	case kind == "file" && place != "":
		return fileSource(place), nil
	case kind != "secret" || len(validation.IsDNS1123Label(namespace))+len(validation.IsDNS1123Subdomain(name)) > 0:
		return nil, errors.New("name the CA as secret:NAMESPACE/NAME or file:PATH")
	case config.CALifetime < lifetimesPerCA*config.MaxLifetime:
		return nil, fmt.Errorf("a CA must last %d times as long as a certificate, to be renewed in time; raise --ca-lifetime, or lower --max-lifetime", lifetimesPerCA)
	}
	return (&secretSource{Config: config, api: kube.Secrets().On(conn, namespace), name: name, publisher: publisher}).follow, nil
}

// overlaps reports whether a target is the CA's file, or is in its folder or its Secret.
func overlaps(target trust.Target, kind, place string) bool {
	targetKind, targetPlace, _ := strings.Cut(string(target), ":")
	if kind == "file" {
		return strings.EqualFold(targetKind, kind) && (disk.SamePath(targetPlace, place) || disk.SamePath(filepath.Dir(targetPlace), place))
	}
	return strings.EqualFold(targetKind, kind) && strings.HasPrefix(targetPlace, place+"/")
}

func fileSource(path string) source {
	return func(ctx context.Context) iter.Seq2[*signingCA, error] {
		return func(yield func(*signingCA, error) bool) {
			for range filewatch.Wakeups(ctx, filewatch.DefaultPoll, path, filepath.Join(path, certKey)) {
				ca, err := readCA(path)
				if err != nil {
					err = unusable{fmt.Errorf("%s: %w", path, err)}
				}
				if !yield(ca, err) {
					return
				}
			}
		}
	}
}

func readCA(path string) (*signingCA, error) {
	certFile, keyFile, bundlePEM := path, strings.TrimSuffix(path, filepath.Ext(path))+".key", []byte(nil)
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		certFile, keyFile = filepath.Join(path, certKey), filepath.Join(path, keyKey)
		if bundlePEM, err = pemfile.ReadFile(filepath.Join(path, bundleKey)); err != nil && !errors.Is(err, os.ErrNotExist) {
			return nil, err
		}
	} else if contents, _ := pemfile.Load(path); len(contents.Keys) > 0 || disk.IsMissing(keyFile) {
		keyFile = path
	}
	certPEM, certErr := pemfile.ReadFile(certFile)
	keyPEM, keyErr := pemfile.ReadFile(keyFile)
	if err := cmp.Or(certErr, keyErr); err != nil {
		return nil, err
	}
	return parseCA(certPEM, keyPEM, bundlePEM)
}

// An outdated error stops the signing and the publishing, since the CA may have been replaced.
type outdated struct{ error }

// A secretSource follows a Secret. If that has a CA of ours, or none, it also keeps that renewed.
type secretSource struct {
	Config
	api       *kube.Resource[*corev1.Secret, *corev1.SecretList]
	name      string
	publisher *trust.Syncer

	// wasGiven keeps a Secret that someone is replacing from getting a CA of ours.
	wasGiven bool
	// unwritten is the CA that a dry run would make.
	unwritten *signingCA
}

type sighting struct {
	secret *corev1.Secret
	err    error
}

func (s *secretSource) follow(ctx context.Context) iter.Seq2[*signingCA, error] {
	return func(yield func(*signingCA, error) bool) {
		var watching sync.WaitGroup
		defer watching.Wait()
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		var seen latest.Value[sighting]
		watching.Go(func() {
			for secret, err := range s.api.Stream(listwatch.ByName(s.name)).One(ctx) {
				seen.Store(&sighting{secret, err})
			}
		})
		backoff := retry.Counter{}
		for _, err := seen.Wait(ctx); err == nil; err = ctx.Err() {
			changed, pause := seen.Changed(), min(filewatch.DefaultPoll, s.CALifetime/100)
			ca, fault := s.look(ctx, *seen.Load())
			if fault != nil {
				fault, pause = fmt.Errorf("%s: %w", s.CA, fault), backoff.FailAfter(retry.After(fault))
			} else {
				backoff.Reset()
			}
			if (ca != nil || fault != nil) && !yield(ca, fault) {
				return
			}
			select {
			case <-changed:
			case <-time.After(pause):
			case <-ctx.Done():
			}
		}
	}
}

// look returns the CA that the Secret has, and writes what is due. The watch brings the result.
func (s *secretSource) look(ctx context.Context, now sighting) (ca *signingCA, err error) {
	if now.err != nil {
		return nil, outdated{now.err}
	}
	secret := cmp.Or(now.secret.DeepCopy(), &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: s.name}, Type: corev1.SecretTypeTLS})
	if now.secret != nil {
		ca, err = parseCA(secret.Data[certKey], secret.Data[keyKey], secret.Data[bundleKey])
		if s.wasGiven = !isOwn(secret.Data); err != nil || s.wasGiven || s.DryRun {
			return ca, err
		}
	} else if s.wasGiven {
		return nil, errors.New("the Secret is gone; put it back, or restart the signer for a CA of its own")
	}
	renewal := renewal{name: s.Rules.SignerName, lifetime: s.CALifetime, longest: s.MaxLifetime, now: time.Now(), isPublished: s.isPublished(ca)}
	step, err := renewal.advance(secret)
	if err != nil || step == "" {
		return ca, err
	} else if s.DryRun {
		return s.pretend(secret)
	}
	ctx, cancel := context.WithTimeout(ctx, listwatch.RequestTimeout)
	defer cancel()
	if now.secret == nil {
		// With a manager of its own, this conflicts with any Secret that has come first.
		_, err = s.api.Apply(ctx, secret, "certrotor-sign/"+rand.Text(), false)
	} else {
		_, err = s.api.Update(ctx, secret, metav1.UpdateOptions{})
	}
	if err == nil {
		s.Logger.Info(step, "ca", s.CA)
	} else if apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) {
		err = nil
	}
	return ca, err
}

// pretend gives a dry run the same CA at each look.
func (s *secretSource) pretend(secret *corev1.Secret) (ca *signingCA, err error) {
	if s.unwritten == nil {
		s.Logger.Info("would make a CA", "ca", s.CA)
		s.unwritten, err = parseCA(secret.Data[certKey], secret.Data[keyKey], nil)
	}
	return s.unwritten, err
}

// isPublished may be true a moment early, while a target is being written. The switch asks again.
func (s *secretSource) isPublished(ca *signingCA) bool {
	if ca == nil || string(s.publisher.Bundle()) != string(pemfile.EncodeBundle(ca.bundle)) {
		return false
	}
	return !slices.ContainsFunc(s.publisher.Status().Targets, func(t trust.EndpointStatus) bool { return t.Err != nil })
}
