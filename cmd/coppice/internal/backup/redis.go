package backup

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/coppice/coppice/internal/database"
	backupv1 "github.com/coppice/coppice/proto/coppice/backup/v1"
)

// durableKeys matches the Redis keys that a backup holds. Sessions and the audit log are
// recovered from the storage, nodes join again, and all other keys are temporary.
var durableKeys = regexp.MustCompile(`^coppice:(` +
	`layout|organisations|api-keys|templates|authority|fleet-authority|credential-organisations|encrypting-organisations|audit-key|audit-organisations|` +
	`\{[^}]+\}:(organisation|projects|users|key-ids|quotas|usage:.+)|` +
	`\{[^}]+\}:(policies|policy-names|approval-settings|credential-key|encryption|secrets|secret-index|secret-revision|secret-chores|loose-values|unsaved-tokens|notes:.+))$`)

// batchSize is even, since a hash's and a sorted set's arguments come in pairs.
const batchSize = 1000

// writeCommands maps each type of key to the command that writes it.
var writeCommands = map[string]string{"string": "SET", "hash": "HSET", "set": "SADD", "zset": "ZADD"}

// dumpKeys reads the durable keys, sorted by name.
func dumpKeys(ctx context.Context, db *database.DB) (keys []*backupv1.Key, _ error) {
	var names []string
	err := db.EachMaster(ctx, func(ctx context.Context, master *redis.Client) error {
		scan := master.Scan(ctx, 0, database.GlobalKey("*"), batchSize).Iterator()
		for name := range scan.Vals(ctx) {
			if durableKeys.MatchString(name) {
				names = append(names, name)
			}
		}
		return scan.Err()
	})
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		var key *backupv1.Key
		if err == nil {
			key, err = database.Get(ctx, func() (*backupv1.Key, error) { return dumpKey(ctx, db.Redis, name) })
		}
		if len(key.GetArguments()) > 0 {
			keys = append(keys, key)
		}
	}
	return keys, err
}

func dumpKey(ctx context.Context, client redis.Cmdable, name string) (*backupv1.Key, error) {
	kind, err := client.Type(ctx, name).Result()
	var arguments []string
	switch kind {
	case "string":
		arguments = make([]string, 1)
		arguments[0], err = client.Get(ctx, name).Result()
	case "set":
		arguments, err = client.SMembers(ctx, name).Result()
	case "hash":
		var fields map[string]string
		fields, err = client.HGetAll(ctx, name).Result()
		for field, value := range fields {
			arguments = append(arguments, field, value)
		}
	case "zset":
		var members []redis.Z
		members, err = client.ZRangeWithScores(ctx, name, 0, -1).Result()
		for _, member := range members {
			arguments = append(arguments, fmt.Sprint(member.Score), fmt.Sprint(member.Member))
		}
	}
	if err != nil {
		return nil, err
	}
	key := &backupv1.Key{Name: name, Type: kind}
	for _, argument := range arguments {
		key.Arguments = append(key.Arguments, []byte(argument))
	}
	left, err := client.PTTL(ctx, name).Result()
	if left > 0 {
		key.ExpireTime = timestamppb.New(time.Now().Add(left))
	}
	return key, err
}

// secretRevisions returns a counter for each organisation, which changes whenever one of its
// secrets is set or removed.
func secretRevisions(ctx context.Context, db *database.DB) (map[string]string, error) {
	orgs, err := listOrganisations(ctx, db)
	revisions := map[string]string{}
	for _, org := range orgs {
		if err == nil {
			revisions[org], err = database.Get(ctx, func() (string, error) { return db.Redis.Get(ctx, database.OrgKey(org, "secret-revision")).Result() })
		}
	}
	return revisions, err
}

// listOrganisations returns none for a database that no scheduler has used.
func listOrganisations(ctx context.Context, db *database.DB) ([]string, error) {
	return db.Members(ctx, database.GlobalKey("organisations"))
}

// loadKeys writes keys to Redis. It is idempotent.
func loadKeys(ctx context.Context, db *database.DB, keys []*backupv1.Key) error {
	for _, key := range keys {
		err := database.Retry(ctx, func() error {
			_, err := db.Redis.Pipelined(ctx, func(pipe redis.Pipeliner) error {
				for arguments := range slices.Chunk(key.GetArguments(), batchSize) {
					command := []any{writeCommands[key.GetType()], key.GetName()}
					for _, argument := range arguments {
						command = append(command, argument)
					}
					pipe.Do(ctx, command...)
				}
				if key.GetExpireTime() != nil {
					pipe.PExpireAt(ctx, key.GetName(), key.GetExpireTime().AsTime())
				}
				return nil
			})
			return err
		})
		if err != nil {
			return fmt.Errorf("restore %s: %w", key.GetName(), err)
		}
	}
	return nil
}
