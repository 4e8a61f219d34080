// Command coppice-scheduler is the control plane and the public API. It keeps no
// state of its own, so any number may run.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"

	"github.com/coppice/coppice/internal/apikey"
	"github.com/coppice/coppice/internal/arch"
	"github.com/coppice/coppice/internal/config"
	"github.com/coppice/coppice/internal/daemon"
	"github.com/coppice/coppice/internal/mtls"
	"github.com/coppice/coppice/internal/retry"
	"github.com/coppice/coppice/internal/rpc"
	"github.com/coppice/coppice/internal/telemetry"
	"github.com/coppice/coppice/internal/upstream"
	backupv1 "github.com/coppice/coppice/proto/coppice/backup/v1"
	credentialsv1 "github.com/coppice/coppice/proto/coppice/credentials/v1"
	snapshotterv1 "github.com/coppice/coppice/proto/coppice/snapshotter/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
	"github.com/coppice/coppice/services/scheduler/internal/api"
	"github.com/coppice/coppice/services/scheduler/internal/approvals"
	"github.com/coppice/coppice/services/scheduler/internal/audit"
	"github.com/coppice/coppice/services/scheduler/internal/auditlog"
	"github.com/coppice/coppice/services/scheduler/internal/auth"
	"github.com/coppice/coppice/services/scheduler/internal/core"
	"github.com/coppice/coppice/services/scheduler/internal/erasure"
	"github.com/coppice/coppice/services/scheduler/internal/fleet"
	"github.com/coppice/coppice/services/scheduler/internal/nodeapi"
	"github.com/coppice/coppice/services/scheduler/internal/notes"
	"github.com/coppice/coppice/services/scheduler/internal/sessions"
	"github.com/coppice/coppice/services/scheduler/internal/store"
	"github.com/coppice/coppice/services/scheduler/internal/usage"
)

// certificateTimeout is long enough for the credentials service to start.
const certificateTimeout = 3 * time.Second

func main() {
	daemon.AllocateHeapBallast()
	daemon.Main("scheduler", run)
}

func run(ctx context.Context, settings config.Config) error {
	if err := sessions.CheckDefaults(settings.Scheduler); err != nil {
		return fmt.Errorf("scheduler.default_snapshots or scheduler.default_idle: %s", status.Convert(err).Message())
	}
	db, err := store.Open(settings.Redis)
	if err != nil {
		return err
	}
	defer db.Close()
	if db.DefaultArchitecture = settings.Scheduler.DefaultArchitecture; settings.Fleet.Listen == "" {
		// The records may come from the backup of a machine that had another.
		db.DefaultArchitecture = arch.Native
	}
	if err := db.CheckLayout(ctx); err != nil {
		return err
	}
	// The control plane's id records whether the database was empty, so it must be created before
	// the first organisation.
	if _, err := db.ControlPlane(ctx); err != nil {
		return err
	}
	if err := bootstrap(ctx, db, settings.Scheduler); err != nil {
		return err
	}
	risks, _ := db.DurabilityWarnings(ctx) // Some hosted Redis servers do not reveal their settings.
	for _, risk := range risks {
		slog.Warn(risk)
	}
	credentialsConn, err := rpc.Dial(settings.Credentials.SchedulerAddress())
	if err != nil {
		return err
	}
	snapshotter, err := rpc.Dial(settings.Snapshotter.Listen, rpc.SendControlPlane(db.ControlPlane))
	if err != nil {
		return err
	}

	group, ctx := errgroup.WithContext(ctx)
	issuer := nodeapi.Issuer{Service: credentialsv1.NewCertificateServiceClient(credentialsConn), Lifetime: settings.Fleet.CertificateLifetime}
	var certificate *mtls.Certificate
	var dial fleet.Dialer
	if settings.Fleet.Listen != "" {
		if certificate, err = ownCertificate(ctx, settings.Fleet.IdentityFile, issuer); err != nil {
			return err
		}
		dial = func(node, address string) (*grpc.ClientConn, error) {
			return certificate.Dial(mtls.Identity{Role: mtls.Node, Node: node}, address)
		}
	}
	nodes := fleet.New(db, settings.Scheduler.NodeTimeout, dial)
	if _, err := nodes.Refresh(ctx); err != nil {
		return err
	}
	recordKeys := credentialsv1.NewRecordKeyServiceClient(credentialsConn)
	noteStore := notes.Store{DB: db.Database(), Keys: recordKeys}
	auditLog := auditlog.New(db.Database(), auditlog.Peers{
		Keys: recordKeys, Outbox: credentialsv1.NewAuditOutboxServiceClient(credentialsConn), Bucket: snapshotterv1.NewArchiveServiceClient(snapshotter),
	}, settings.Credentials)
	recorder := audit.NewRecorder(auditLog)
	defer recorder.Close()
	peers := core.Peers{
		Grants:        credentialsv1.NewGrantServiceClient(credentialsConn),
		OwnKeys:       credentialsv1.NewOwnKeyServiceClient(credentialsConn),
		Storage:       snapshotterv1.NewSnapshotterServiceClient(snapshotter),
		BucketRecords: snapshotterv1.NewBucketRecordServiceClient(snapshotter),
	}
	parts := core.New(ctx, db, nodes, peers, settings.Scheduler)
	if err := parts.Revocations.ReadAll(ctx); err != nil {
		return err
	}
	dialer, err := upstream.NewDialer(settings.Gateway)
	if err != nil {
		return err
	}
	tracker := usage.NewTracker(db, settings.Scheduler.NodeTimeout+2*settings.Usage.Interval)
	telemetry.OnScrape(parts.Reconciler.WriteMetrics)
	telemetry.OnScrape(tracker.Describe)
	approvalService := approvals.New(db, recorder, noteStore, dialer)
	publicAPI := &api.Backend{Store: db, Fleet: nodes, Credentials: credentialsConn, Snapshotter: snapshotter, Core: parts, Approvals: approvalService, AuditLog: auditLog, AuditRecorder: recorder, Certificate: certificate}
	publicAPI.AuditCommandLines = settings.Scheduler.AuditCommandLines
	publicAPI.Eraser = erasure.Eraser{Store: db, Keys: credentialsv1.NewKeyServiceClient(credentialsConn), Storage: peers.Storage}
	nodeAPI := &nodeapi.Backend{Store: db, Fleet: nodes, Credentials: credentialsConn, Core: parts, Approvals: approvalService, Issuer: issuer, Usage: tracker}
	nodeAPI.AuditLog, nodeAPI.Notes = auditlog.GatewayServer{Log: auditLog}, noteStore

	public, options, err := listen(settings.Scheduler)
	if err != nil {
		return err
	}
	local := rpc.NewServer()
	backupv1.RegisterBackupServiceServer(local, auditlog.BackupServer{Log: auditLog})
	if certificate == nil {
		nodeAPI.RegisterLocal(local)
		gatewayListener, err := rpc.Listen(settings.Scheduler.ApprovalListen)
		if err != nil {
			return fmt.Errorf("scheduler.approval_listen: %w", err)
		}
		group.Go(func() error { return rpc.Serve(ctx, nodeAPI.LocalGateway(), gatewayListener) })
	} else {
		remote, err := net.Listen("tcp", settings.Fleet.Listen)
		if err != nil {
			return fmt.Errorf("fleet.listen: %w", err)
		}
		group.Go(func() error { return rpc.Serve(ctx, nodeAPI.Remote(certificate), remote) })
	}
	if certificate == nil || settings.Scheduler.FleetListen != "" {
		listener, err := rpc.Listen(settings.Scheduler.FleetListen)
		if err != nil {
			return fmt.Errorf("scheduler.fleet_listen: %w", err)
		}
		group.Go(func() error { return rpc.Serve(ctx, local, listener) })
	}
	group.Go(func() error { auditLog.Run(ctx); return nil })
	group.Go(func() error { nodeAPI.WatchStorage(ctx, peers.Storage); return nil })
	group.Go(func() error { db.Listen(ctx); return nil })
	group.Go(func() error { tracker.WatchStorage(ctx, peers.Storage, settings.Usage.Interval); return nil })
	group.Go(func() error { approvalService.Run(ctx); return nil })
	group.Go(func() error { publicAPI.Eraser.Run(ctx); return nil })
	group.Go(func() error { parts.Run(ctx); return nil })
	group.Go(func() error { return rpc.Serve(ctx, api.NewServer(publicAPI, options...), public) })
	return group.Wait()
}

// ownCertificate gets the scheduler's certificate, and renews it until ctx ends. While the vault is
// unreachable, it uses the previous certificate.
func ownCertificate(ctx context.Context, path string, issuer nodeapi.Issuer) (certificate *mtls.Certificate, err error) {
	issue := issuer.For(mtls.Identity{Role: mtls.Scheduler})
	err = retry.WhileUnavailable(ctx, certificateTimeout, func() (err error) {
		certificate, err = mtls.Obtain(ctx, path, issue)
		return err
	})
	if err != nil {
		if certificate, _ = mtls.Load(path); certificate == nil || certificate.Expiry().Before(time.Now()) {
			return nil, rpc.Wrap(err, "get a certificate for the fleet")
		}
	}
	go certificate.KeepFresh(ctx, issue)
	return certificate, nil
}

// bootstrap creates the operator's organisation and the keys that the settings name. A key that
// was revoked stays revoked.
func bootstrap(ctx context.Context, db *store.Store, settings config.Scheduler) error {
	configure := func(setting, path string, key *coppicev1.Key) error {
		if path == "" {
			return nil
		}
		secret, err := apikey.Read(path)
		if err != nil {
			return fmt.Errorf("scheduler.%s: %w", setting, err)
		}
		record := auth.NewKeyRecord(secret, key)
		record.Configured = true
		return db.Keys.Add(ctx, record)
	}
	if err := db.EnsureOrganisation(ctx, auth.OperatorOrganisation); err != nil {
		return err
	}
	return cmp.Or(
		configure("bootstrap_key_file", settings.BootstrapKeyFile, &coppicev1.Key{Name: "bootstrap", Organisation: auth.OperatorOrganisation, Role: coppicev1.Role_ROLE_ADMIN}),
		configure("platform_key_file", settings.PlatformKeyFile, &coppicev1.Key{Name: "platform", Role: coppicev1.Role_ROLE_PLATFORM}))
}

// listen opens the public address. Any address but loopback needs TLS.
func listen(settings config.Scheduler) (net.Listener, []grpc.ServerOption, error) {
	address, err := net.ResolveTCPAddr("tcp", settings.Listen)
	if err != nil {
		return nil, nil, fmt.Errorf("scheduler.listen: %w", err)
	}
	var options []grpc.ServerOption
	switch {
	case settings.TLS.CertFile != "":
		secure, err := credentials.NewServerTLSFromFile(settings.TLS.CertFile, settings.TLS.KeyFile)
		if err != nil {
			return nil, nil, fmt.Errorf("scheduler.tls: %w", err)
		}
		options = append(options, grpc.Creds(secure))
	case !address.IP.IsLoopback():
		return nil, nil, errors.New("scheduler.listen is not a loopback address, so API keys would be sent unencrypted: set scheduler.tls")
	default:
		options = append(options, rpc.LargeReads)
	}
	listener, err := net.ListenTCP("tcp", address)
	return listener, options, err
}
